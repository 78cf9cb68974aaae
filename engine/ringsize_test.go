package engine_test

import (
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestAFXDPDeepensOnlyARingOfNoChosenSize(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	for asked, want := range map[int]int{0: 16384, 4096: 4096} {
		e := testutil.Must(engine.Open(engine.Config{Interface: testutil.HostLink, Backend: engine.AFXDP, RingSize: asked}))
		testutil.Check(t, e.Start())
		testutil.Eventually(t, "the tile's counters", func() bool { return e.Stats().Tiles[0].RingSize > 0 })
		if got := e.Stats().Tiles[0].RingSize; got != want {
			t.Errorf("RingSize %d gave a ring of %d, want %d", asked, got, want)
		}
		testutil.Check(t, e.Close())
	}
}
