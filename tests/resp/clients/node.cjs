// ioredis.
const assert = require("node:assert/strict");
const Redis = require("ioredis");

async function main(port, store) {
  const address = { host: "127.0.0.1", port };
  const client = store === "cluster" ? new Redis.Cluster([address]) : new Redis(address);
  const counts = await Promise.all([1, 2, 3].map(() => client.incr("node")));
  assert.deepEqual(counts, [1, 2, 3]);
  const replies = await client.multi().hincrby("{node}h", "n", 2).expire("{node}h", 60).exec();
  assert.deepEqual(replies, [[null, 2], [null, 1]]);
  assert.deepEqual({ ...(await client.hgetall("{node}h")) }, { n: "2" });
  await client.set("node", "text");
  await assert.rejects(client.incr("node"), /ERR value is not an integer or out of range/);
  await client.quit();
  console.log("done");
}

main(Number(process.argv[2]), process.argv[3]);
