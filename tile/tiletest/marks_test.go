package tiletest_test

import (
	"testing"

	"github.com/millrace-io/millrace/tile"
	"github.com/millrace-io/millrace/tile/tiletest"
)

func TestTTLDSCPAndECN(t *testing.T) {
	var got [][3]uint8
	tl := tiletest.New(t, each(func(_ *tile.Batch, p *tile.Packet) {
		got = append(got, [3]uint8{p.TTL(), p.DSCP(), p.ECN()})
	}))
	tl.Deliver(
		tiletest.Packet{},
		tiletest.Packet{TTL: 7, DSCP: 46, ECN: 1},
		tiletest.Packet{TTL: 255, DSCP: 63, ECN: 3, Src: addrPort("[fd00::1]:1")},
		tiletest.Packet{TTL: 1, DSCP: 10, ECN: 2, Tunnel: tiletest.Tunnel{Encap: tile.EncapVXLAN}},
	)
	equal(t, "marks", got, [][3]uint8{{64, 0, 0}, {7, 46, 1}, {255, 63, 3}, {1, 10, 2}})
}
