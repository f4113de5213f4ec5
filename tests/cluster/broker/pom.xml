<!-- Names the Kafka broker and its benchmark tools, for .ci/install. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>coalescer</groupId>
  <artifactId>broker</artifactId>
  <version>0</version>
  <properties>
    <kafka>4.3.0</kafka>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>${kafka}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka-tools</artifactId>
      <version>${kafka}</version>
    </dependency>
  </dependencies>
  <build>
    <directory>../../../target/tools/maven</directory>
  </build>
</project>
