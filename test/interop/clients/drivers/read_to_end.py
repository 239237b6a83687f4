"""Usage: read_to_end.py BROKER TOPIC. Reads until its position is the end offset, as a cache is loaded."""

import sys

from kafka import KafkaConsumer, TopicPartition

broker, topic = sys.argv[1:]
settings = {name: 30_000 for name in ["api_version_auto_timeout_ms"] if name in KafkaConsumer.DEFAULT_CONFIG}
consumer = KafkaConsumer(bootstrap_servers=broker, auto_offset_reset="earliest", **settings)
partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
consumer.assign(partitions)
ends = consumer.end_offsets(partitions)
while any(consumer.position(partition) < end for partition, end in ends.items()):
    for records in consumer.poll(timeout_ms=200).values():
        for record in records:
            print(record.partition, record.offset, record.key.decode())
