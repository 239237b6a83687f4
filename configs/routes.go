package configs

// Route turns the MQTT messages that it matches into Kafka records.
// Package bridge/route checks the patterns and templates, and supplies the route used when there is none.
type Route struct {
	Match string `mapstructure:"match"`
	Topic string `mapstructure:"topic"`
	Key   string `mapstructure:"key"`  // DefaultRouteKey unless the file gives one, which may be ""
	GUID  string `mapstructure:"guid"` // empty: minted
}

// DefaultRouteKey keys a record by its MQTT topic.
const DefaultRouteKey = "{mqtt_topic}"

// setDefaults is called on each entry of the list before its keys are read.
func (r *Route) setDefaults() { r.Key = DefaultRouteKey }

func validateRoutes(r report, routes []Route) {
	for i, route := range routes {
		if route.Match == "" {
			r.at(i).add("match", nil, `is missing; give an MQTT topic filter, such as "plant/#"`)
		}
		if route.Topic == "" {
			r.at(i).add("topic", nil, "is missing; name the Kafka topic that the messages go to")
		}
	}
}
