package tile_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/millrace-io/millrace/tile"
)

func TestBadDestinations(t *testing.T) {
	at := netip.MustParseAddrPort
	to := at("198.18.0.1:2055")
	for _, c := range []struct {
		config tile.DestinationConfig
		want   string
	}{
		{tile.DestinationConfig{}, "set Addr"},
		{tile.DestinationConfig{Addr: at("198.18.0.1:0")}, "set Addr"},
		{tile.DestinationConfig{Addr: at("[::]:1")}, "set Addr"},
		{tile.DestinationConfig{Addr: to, Source: at("[fd00::2]:1")}, "other IP version"},
		{tile.DestinationConfig{Addr: to, Source: at("239.1.1.1:1")}, "multicast"},
		{tile.DestinationConfig{Addr: to, BypassOnly: true, MTU: -1}, "under 68"},
		{tile.DestinationConfig{Addr: to, BypassOnly: true, DSCP: 184}, "divide by 4"},
		{tile.DestinationConfig{Addr: to, BypassOnly: true, DSCP: 1, KeepDSCP: true}, "not both"},
		{tile.DestinationConfig{Addr: to, KeepSource: true}, "set BypassOnly"},
		{tile.DestinationConfig{Addr: to, TTL: 1}, "set BypassOnly"},
	} {
		if _, err := tile.NewDestination(c.config); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: %v, want %q", c.config, err, c.want)
		}
	}
}
