# Ferry beside the Mosquitto that a gateway already runs. Devices keep publishing
# to Mosquitto; Ferry subscribes to it and acknowledges each message once it is on
# flash. Give Mosquitto the settings in mosquitto.conf, or it drops messages while
# Ferry is stopped. See docs/sources.md.

mqtt:
  listen: []                        # Mosquitto has port 1883
  sources:
    - name: mosquitto               # part of the default client id: renaming starts a new session
      url: tcp://127.0.0.1:1883
      subscribe: ["#"]
      # username: ferry
      # password_file: mosquitto.password

routes:                             # the first match wins
  - match: "+/+/debug/#"
    exclude: true                   # counted, not stored
  - match: "#"
    topic: mqtt                     # keyed by MQTT topic, so each one stays in order
    # guid: "{json.ts}"             # if readings carry a time, a redelivery is then stored once

# mirrors:
#   - name: central
#     brokers: ["central.example.com:9092"]
