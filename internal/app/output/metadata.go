package output

import (
	"errors"
	"fmt"
)

// showsMetadata has the kinds that pass on a packet's time or its IP header.
var showsMetadata = map[string]bool{"pcap": true, "json": true, "netdev": true, "memif": true, "kafka": true, "nats": true, "stream": true}

// askForMetadata has sockets pay for the control messages once an output needs them.
func (s Spec) askForMetadata(env Env) error {
	if env.Engine == nil || !showsMetadata[s.Kind] {
		return nil
	}
	err := env.Engine.AskForMetadata()
	if errors.Is(err, errors.ErrUnsupported) {
		env.Log.Warn(fmt.Sprintf("%s gets approximate times, a TTL of 64 and a DSCP of 0: %v", s.Name(), err))
		return nil
	}
	return err
}
