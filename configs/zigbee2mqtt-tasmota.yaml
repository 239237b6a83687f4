# Zigbee2MQTT and Tasmota devices on an existing Mosquitto, with their default
# topics. Both publish at QoS 0 unless told otherwise, which Mosquitto keeps while
# Ferry is stopped only with the settings in mosquitto.conf.

mqtt:
  listen: []                        # Mosquitto has port 1883
  sources:
    - name: home
      url: tcp://127.0.0.1:1883
      subscribe: ["zigbee2mqtt/#", "tele/#", "stat/#"]

topics:
  - {name: availability, partitions: 1, cleanup: compact}    # keeps each device's latest

routes:                             # the first match wins
  # Zigbee2MQTT: leave out the bridge's own traffic, and commands to devices.
  - {match: "zigbee2mqtt/bridge/#", exclude: true}
  - {match: "zigbee2mqtt/+/set/#", exclude: true}
  - {match: "zigbee2mqtt/+/get/#", exclude: true}

  - match: zigbee2mqtt/{device}/availability
    topic: availability
    key: "zigbee/{device}"

  - match: zigbee2mqtt/{device}
    topic: zigbee
    key: "{device}"
    # timestamp: "{json.last_seen}" # with Zigbee2MQTT's last_seen set to ISO_8601 or epoch

  - match: "zigbee2mqtt/#"          # friendly names with a slash in them
    topic: zigbee

  # Tasmota. LWT is plain text: Online or Offline.
  - match: tele/{device}/LWT
    topic: availability
    key: "tasmota/{device}"

  - match: tele/{device}/#
    topic: tasmota
    key: "{device}"
    # timestamp: "{json.Time}"      # needs a zone, which Tasmota adds after SetOption52 1

  - match: stat/{device}/#
    topic: tasmota
    key: "{device}"
