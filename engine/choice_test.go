package engine_test

import (
	"strings"
	"testing"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestChoice(t *testing.T) {
	if !testutil.Isolate(t) {
		return
	}
	testutil.NewPeer(t, 1)
	expect := func(cfg engine.Config, backend engine.Backend, reasons ...string) {
		t.Helper()
		e, err := engine.Open(cfg)
		var info engine.Info
		if err == nil {
			info = e.Info()
			t.Cleanup(func() { e.Close() })
		} else {
			info.Reason = err.Error()
		}
		for _, want := range reasons {
			if info.Backend != backend || !strings.Contains(info.Reason, want) {
				t.Errorf("%s on %q: %q because %q; want %q because of %q", cfg.Backend, cfg.Interface, info.Backend, info.Reason, backend, want)
			}
		}
	}
	auto := engine.Config{Interface: testutil.HostLink, RingSize: 64}
	expect(engine.Config{}, engine.Socket, "no interface was named")
	expect(engine.Config{Interface: testutil.HostLink, Backend: engine.MLX5}, "", "not a ConnectX port")
	expect(auto, engine.AFXDP, "not mlx5: eth0 is not a ConnectX port")
	expect(auto, engine.Socket, "not mlx5", "not afxdp", "another XDP program")
	expect(engine.Config{Interface: testutil.HostLink, Backend: engine.AFXDP}, "", "another XDP program")
	expect(engine.Config{Interface: testutil.HostLink, Promiscuous: true}, "", "promiscuous needs")
}
