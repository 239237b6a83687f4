# Sparkplug B, whose topics are spBv1.0/GROUP/TYPE/NODE[/DEVICE].
#
# A consumer can decode NDATA and DDATA only after the births that define their
# aliases, and one sequence number runs through a node and all its devices. So the
# key is the group and node alone: everything from one node lands in one partition,
# in order, here and upstream. The Protobuf payload is stored untouched, and the
# header mqtt-topic gives the message type and the device.

mqtt:
  listen: ["tcp://127.0.0.1:1883"]

topics:
  - {name: sparkplug, partitions: 4}
  - {name: sparkplug-hosts, partitions: 1, cleanup: compact}

routes:                             # the first match wins
  - match: spBv1.0/STATE/{host}     # a host application's JSON birth and death
    topic: sparkplug-hosts
    key: "{host}"

  - match: STATE/{host}             # the same before Sparkplug 3.0
    topic: sparkplug-hosts
    key: "{host}"

  - match: spBv1.0/{group}/+/{node}/#   # "/#" also matches a topic with no device
    topic: sparkplug
    key: "{group}/{node}"

# mirrors:
#   - name: central
#     brokers: ["central.example.com:9092"]
