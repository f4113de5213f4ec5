// go-redis.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/redis/go-redis/v9"
)

func expect(command redis.Cmder, wanted string) {
	if command.String() != wanted {
		log.Fatalf("expected %q, found %q", wanted, command.String())
	}
}

func main() {
	ctx := context.Background()
	client := redis.NewUniversalClient(&redis.UniversalOptions{
		Addrs:         []string{"127.0.0.1:" + os.Args[1]},
		IsClusterMode: os.Args[2] == "cluster",
	})
	expect(client.IncrBy(ctx, "go", 5), "incrby go 5: 5")
	transaction := client.TxPipeline()
	sum := transaction.HIncrByFloat(ctx, "{go}h", "usd", 1.5)
	transaction.Expire(ctx, "{go}h", time.Minute)
	if _, err := transaction.Exec(ctx); err != nil {
		log.Fatal(err)
	}
	expect(sum, "hincrbyfloat {go}h usd 1.5: 1.5")
	expect(client.HGetAll(ctx, "{go}h"), "hgetall {go}h: map[usd:1.5]")
	expect(client.Get(ctx, "none"), "get none: redis: nil")
	fmt.Println("done")
}
