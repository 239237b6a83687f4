"""Usage: read_json.py BROKER TOPIC GROUP COUNT. A consumer as people write it, with no timer shortened."""

import json
import os
import sys
from itertools import islice

from kafka import KafkaConsumer

broker, topic, group, count = sys.argv[1:]
consumer = KafkaConsumer(
    topic,
    bootstrap_servers=[broker],
    security_protocol="SASL_SSL",
    ssl_cafile=os.environ["CA_FILE"],
    sasl_mechanism="SCRAM-SHA-256",
    sasl_plain_username=os.environ["SASL_USERNAME"],
    sasl_plain_password=os.environ["SASL_PASSWORD"],
    group_id=group,
    auto_offset_reset="earliest",
    enable_auto_commit=True,
    value_deserializer=lambda value: json.loads(value.decode("utf-8")),
)
for message in islice(consumer, int(count)):
    print(message.value["pressure"])
consumer.close()
