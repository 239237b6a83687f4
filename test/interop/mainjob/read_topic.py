"""Usage: read_topic.py BROKER TOPIC. Prints a whole topic with kafka-python, for readers_test.go."""

import sys

from kafka import KafkaConsumer, TopicPartition

broker, topic = sys.argv[1:]
# Version 2 gives up on its first contact after 2 s, which a busy machine can exceed.
patient = {name: 30_000 for name in ["api_version_auto_timeout_ms"] if name in KafkaConsumer.DEFAULT_CONFIG}
consumer = KafkaConsumer(bootstrap_servers=broker, auto_offset_reset="earliest", **patient)
partitions = [TopicPartition(topic, number) for number in consumer.partitions_for_topic(topic)]
consumer.assign(partitions)
ends = consumer.end_offsets(partitions)
while any(consumer.position(partition) < end for partition, end in ends.items()):
    for records in consumer.poll(timeout_ms=1000).values():
        for record in records:
            headers = ",".join(f"{name}={value.decode()}" for name, value in record.headers)
            print(record.partition, headers, record.key.decode(), record.value.decode(), sep="\t")
