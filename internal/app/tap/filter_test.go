package tap

import (
	"net/netip"
	"testing"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// wants reports whether a rule selects a frame that was refused. The frame is copied to room.
func wants(text string, frame, room []byte) bool {
	var refused []packet.Desc
	b := backend.Burst{Drops: new(drop.Counts), Refused: &refused}
	b.Refuse(drop.Malformed, room[:copy(room, frame)], 0, 0)
	return newFilter(new(flow.MustParse(text)), anyPort).choose(refused, 0) != 0
}

func TestARuleJudgesABrokenFrameByWhatItShows(t *testing.T) {
	const fragmentAt = 20
	payload, room := make([]byte, 40), testutil.Mapped(t, 4096)
	plain, inGRE := testframe.Spec{Payload: payload}, testframe.Spec{Tunnel: testframe.GRE, Payload: payload}
	first, later := plain.Build(), plain.Build()
	first[fragmentAt] = 0x20
	later[fragmentAt+1] = 1
	overlong := inGRE.Build()
	overlong[len(overlong)-len(payload)-3] += 9 // the inner UDP length
	inVXLAN := testframe.Spec{Tunnel: testframe.VXLAN, Payload: payload}.Build()
	for i, c := range []struct {
		frame         []byte
		takes, leaves string
	}{
		{plain.Build()[:60], "udp:9000", "udp:9001"},
		{first, "udp:9000,src=198.18.0.1", "udp:9000,src=198.18.0.3"},
		{later, "", "udp:*"},
		{nil, "", "udp:*"},
		{overlong, "gre/udp:9000", "udp:9000"},
		{inVXLAN, "vxlan/udp:9000", "vxlan/udp:9001"},
		{inVXLAN, "udp:4789", "udp:9000"},
		{inVXLAN[:100], "vxlan", "geneve"},
	} {
		if c.takes != "" && !wants(c.takes, c.frame, room) || wants(c.leaves, c.frame, room) {
			t.Errorf("frame %d: want %q to take it, and %q to leave it", i, c.takes, c.leaves)
		}
	}
}

// The filter runs on a tile, where a panic would end the daemon.
func FuzzAnyFrameIsJudgedAndDescribed(f *testing.F) {
	v6 := netip.MustParseAddrPort("[fd00::1]:9000")
	for _, tunnel := range []testframe.Tunnel{testframe.None, testframe.GRE, testframe.ERSPAN2, testframe.VXLAN} {
		f.Add(testframe.Spec{Tunnel: tunnel}.Build())
		f.Add(testframe.Spec{Tunnel: tunnel, Src: v6, Dst: v6, Options: true, VLANs: []uint16{5}}.Build())
	}
	room := testutil.Mapped(f, 4096)
	f.Fuzz(func(t *testing.T, frame []byte) {
		for size := range min(len(frame), 200) + 1 {
			for _, rule := range []string{"udp:*", "gre/udp:9000", "erspan", "vxlan/udp:9000,key=1"} {
				wants(rule, frame[:size], room)
			}
			if describe(frame[:size:size], nil) == "" {
				t.Fatalf("no line for %x", frame[:size])
			}
		}
	})
}
