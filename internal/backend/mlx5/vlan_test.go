package mlx5_test

import (
	"testing"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
)

func TestAVLANRuleIgnoresPriority(t *testing.T) {
	frame := spec{VLANs: []uint16{300}}.Build()
	frame[14] |= 0xf0 // priority 7, and eligible for dropping
	for _, cfg := range []softnic.Config{{}, {NoMatchers: true}} {
		start(t, cfg, 1, "udp:9000,vlan=300").receive(frame, softnic.Queued)
	}
}
