package afxdp

import (
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/features"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

func TestFramesAreStampedOnceAsked(t *testing.T) {
	inEachMode(t, 1, func(t *testing.T, r *rig, opts Options) {
		r.open(r.config(1), opts, "udp:9000")
		timeOfNext := func() (unixNano int64) {
			r.inject(frameFromPort(0))
			testutil.Eventually(t, "a packet", func() bool {
				r.drain(func(q backend.Queue, d *packet.Desc) { unixNano = q.UnixNano(d.Stamp) })
				return unixNano != 0
			})
			return unixNano
		}
		if got := timeOfNext(); got != backend.NoTime {
			t.Errorf("unasked, a packet has the time %d", got)
		}
		r.StampArrivals()
		if features.HaveProgramHelper(ebpf.XDP, asm.FnXdpAdjustMeta) != nil {
			t.Log("this kernel has no XDP metadata, so only the fallback is tested")
			r.wantWarning("stamps arrivals")
			if got := timeOfNext(); got != backend.NoTime {
				t.Errorf("with no stamp, a packet has the time %d", got)
			}
			return
		}
		for i := range 2 * ringSize { // so that each buffer is used again
			before := time.Now().UnixNano()
			got := timeOfNext()
			if after := time.Now().UnixNano(); got < before || got > after {
				t.Fatalf("packet %d has the time %d, want %d to %d: %v", i, got, before, after, r.Info().Warnings)
			}
		}
	})
}
