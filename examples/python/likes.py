"""Likes a post through a running `coalescer serve`. docs/service.md says how to run it."""

import sys
import uuid
from collections.abc import Iterator

import grpc
from coalescer.v1 import coalescer_pb2 as pb
from coalescer.v1 import coalescer_pb2_grpc as rpc

POST = pb.Key(text="post:42")


def like(update_id: str = "", sequence: int = 0) -> pb.Update:
    op = pb.Op(field="likes", incr=pb.Value(int=1))
    return pb.Update(key=POST, id=update_id, sequence=sequence, ops=[op])


def batches(producer: str) -> Iterator[pb.WriteRequest]:
    for first in range(1, 1001, 100):
        updates = [like(sequence=number) for number in range(first, first + 100)]
        yield pb.WriteRequest(updates=updates, producer=pb.Producer(name=producer))


def count_new(response: pb.WriteResponse) -> int:
    for result in response.results:
        if result.HasField("error"):
            raise RuntimeError(result.error.message)
    return sum(not result.duplicate for result in response.results)


def main(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        service = rpc.CoalescerStub(channel)
        # Everything is sent twice, as after a lost reply. The id and the numbers make that safe.
        name, new = str(uuid.uuid4()), 0
        for _ in range(2):
            new += count_new(service.Write(pb.WriteRequest(updates=[like(name)]), timeout=5))
            new += sum(map(count_new, service.WriteStream(batches(name))))
        found = service.Get(pb.GetRequest(records=[pb.RecordId(key=POST)]), timeout=5)
        print(f"{new} new likes, {found.records[0].fields['likes'].int} in all")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:7420")
