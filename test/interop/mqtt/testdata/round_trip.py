"""Publish at each QoS with paho, and print what the subscription brings back.

Usage: round_trip.py URL LEVEL TOPIC
"""

import queue
import sys
from urllib.parse import urlsplit

import paho.mqtt.client as mqtt
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

PATIENCE = 60

url, level, topic = urlsplit(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
client = mqtt.Client(
    mqtt.CallbackAPIVersion.VERSION2,
    client_id="python",
    protocol=level,
    transport="websockets" if url.scheme == "ws" else "tcp",
    reconnect_on_failure=False,
)
events = queue.Queue()
client.on_subscribe = lambda *_: events.put(None)
client.on_message = lambda _client, _data, message: events.put(message)
client.connect(url.hostname, url.port)
client.loop_start()
client.subscribe(topic, qos=2)
events.get(timeout=PATIENCE)

properties = None
if level == mqtt.MQTTv5:
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty = ("unit", "bar")
for qos in range(3):
    client.publish(topic, f"reading-{qos}", qos, properties=properties).wait_for_publish(PATIENCE)
    message = events.get(timeout=PATIENCE)
    pairs = getattr(message.properties, "UserProperty", [])
    print(message.qos, message.payload.decode(), *(f"{key}:{value}" for key, value in pairs))
client.disconnect()
client.loop_stop()
