"""Drives kafka-python, 2.0.2 or 3.x. drivers_test.go describes the commands."""

import logging
import os
import sys
from itertools import groupby

from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import KafkaConnectionError

# Version 2 gives up on its first contact after 2 s, which a busy machine can exceed.
SETTINGS = {name: 30_000 for name in ["api_version_auto_timeout_ms"] if name in KafkaProducer.DEFAULT_CONFIG}
if "SASL_MECHANISM" in os.environ:
    SETTINGS |= {
        "security_protocol": "SASL_SSL",
        "ssl_cafile": os.environ["CA_FILE"],
        "sasl_mechanism": os.environ["SASL_MECHANISM"],
        "sasl_plain_username": os.environ["SASL_USERNAME"],
        "sasl_plain_password": os.environ["SASL_PASSWORD"],
    }
logging.basicConfig()


def produce(broker: str, topic: str) -> None:
    for codec, lines in groupby((line.split() for line in sys.stdin), key=lambda fields: fields[0]):
        compression = None if codec == "none" else codec
        producer = KafkaProducer(bootstrap_servers=broker, compression_type=compression, linger_ms=20, **SETTINGS)
        results = [producer.send(topic, key=key.encode(), value=value.encode()) for _, key, value in lines]
        for result in results:
            result.get(timeout=60)
        producer.close()


def consume(broker: str, topic: str, group: str) -> None:
    consumer = KafkaConsumer(
        topic,
        bootstrap_servers=broker,
        group_id=group,
        auto_offset_reset="earliest",
        auto_commit_interval_ms=200,
        session_timeout_ms=6000,
        heartbeat_interval_ms=500,
        **SETTINGS,
    )
    while True:
        try:
            for record in consumer:
                print(record.partition, record.offset, record.key.decode(), record.value.decode(), flush=True)
        except KafkaConnectionError as error:  # version 3 raises this while any broker is away
            print(error, file=sys.stderr)


{"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
