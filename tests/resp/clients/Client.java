import java.util.List;
import java.util.Map;
import java.util.Set;
import redis.clients.jedis.AbstractTransaction;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.RedisClient;
import redis.clients.jedis.RedisClusterClient;
import redis.clients.jedis.UnifiedJedis;

/** Jedis. */
final class Client {
  private static void expect(Object found, Object wanted) {
    if (!wanted.equals(found)) {
      throw new AssertionError("expected " + wanted + ", found " + found);
    }
  }

  public static void main(String[] args) {
    HostAndPort address = new HostAndPort("127.0.0.1", Integer.parseInt(args[0]));
    boolean isCluster = args[1].equals("cluster");
    try (UnifiedJedis client =
        isCluster ? RedisClusterClient.create(Set.of(address)) : RedisClient.create(address)) {
      expect(client.hincrBy("java", "n", 2), 2L);
      expect(client.hgetAll("java"), Map.of("n", "2"));
      if (!isCluster) {
        try (AbstractTransaction transaction = client.multi()) {
          transaction.hincrBy("java", "n", 1);
          transaction.expire("java", 60);
          expect(transaction.exec(), List.of(3L, 1L));
        }
      }
    }
    System.out.println("done");
  }
}
