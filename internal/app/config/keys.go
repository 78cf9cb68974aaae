package config

import (
	"cmp"
	"reflect"
	"slices"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/internal/app/daemon"
	"github.com/millrace-io/millrace/internal/app/privilege"
	"github.com/millrace-io/millrace/rss"
)

type settings = daemon.Config

// keys are all but version and the flows. Their names never change. A key comes
// after those it depends on, so that a conflict is blamed on the right one.
var keys = []key{
	newKey("interface", "interface", oneInterface, func(s *settings) *string { return &s.Engine.Interface }),
	newKey("interfaces", "interface", interfaceList, func(s *settings) *[]string { return &s.Engine.Interfaces }),
	newKey("backend", "backend", oneOf[engine.Backend]("auto", "mlx5", "afxdp", "socket", "memif", "portable"), func(s *settings) *engine.Backend { return &s.Engine.Backend }),
	newKey("overlap", "overlap", oneOf[engine.Overlap]("refuse", "specific"), func(s *settings) *engine.Overlap { return &s.Engine.Overlap }),
	newKey("tiles", "tiles", positive, func(s *settings) *int { return &s.Engine.Tiles }),
	newKey("cpus", "cpus", cpuList, func(s *settings) *[]int { return &s.Engine.CPUs }),
	newKey("ring_size", "ring-size", positive, func(s *settings) *int { return &s.Engine.RingSize }),
	newKey("send_ring_size", "", positive, func(s *settings) *int { return &s.Engine.SendRingSize }),
	newKey("receive_buffer", "receive-buffer", parsed(ParseBuffer), func(s *settings) *int { return &s.Engine.ReceiveBuffer }),
	newKey("gro", "", boolean, func(s *settings) *bool { return &s.Engine.GRO }),
	newKey("spin", "", parsed(duration), func(s *settings) *time.Duration { return &s.Engine.Spin }),
	newKey("always_spin", "always-spin", boolean, func(s *settings) *bool { return &s.Engine.AlwaysSpin }),
	newKey("in_order", "", boolean, func(s *settings) *bool { return &s.Engine.InOrder }),
	newKey("checksums", "checksums", ignoresChecksums, func(s *settings) *bool { return &s.Engine.IgnoreChecksums }),
	newKey("promiscuous", "promiscuous", boolean, func(s *settings) *bool { return &s.Engine.Promiscuous }),
	newKey("rss_key", "rss-key", parsed(rssKey), func(s *settings) **rss.Key { return &s.Engine.RSSKey }),
	newKey("metrics", "metrics", parsed(daemon.ListenAddress), func(s *settings) *string { return &s.Metrics }),
	newKey("pprof", "pprof", boolean, func(s *settings) *bool { return &s.Pprof }),
	newKey("control", "control", controlPath, func(s *settings) *string { return &s.Control }),
	newKey("max_sources", "max-sources", integer, func(s *settings) *int { return &s.MaxSources }),
	newKey("user", "user", parsed(privilege.Lookup), func(s *settings) **privilege.User { return &s.User }),

	newKey("xdp.mode", "xdp-mode", oneOf[string]("zerocopy", "copy", "generic"), func(s *settings) *string { return &s.Engine.XDP.Mode }),
	newKey("xdp.busy_poll", "busy-poll", boolean, func(s *settings) *bool { return &s.Engine.XDP.BusyPoll }),

	newKey("mlx5.multi_packet", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoMultiPacket }),
	newKey("mlx5.checksum_offload", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoChecksumOffload }),
	newKey("mlx5.relaxed_ordering", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoRelaxedOrdering }),
	newKey("mlx5.devx", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoDEVX }),
	newKey("mlx5.vector", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoVector }),
	newKey("mlx5.flow_counters", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoFlowCounters }),
	newKey("mlx5.end_padding", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoEndPadding }),
	newKey("mlx5.raw_clock", "", boolean, func(s *settings) *bool { return &s.Engine.MLX5.RawClock }),
	newKey("mlx5.receive_queues", "", positive, func(s *settings) *int { return &s.Engine.MLX5.ReceiveQueues }),
	both(
		newKey("mlx5.inline_send", "", boolean, func(s *settings) *bool { return &s.Engine.MLX5.InlineSend }),
		newKey("mlx5.inline_send", "", negated, func(s *settings) *bool { return &s.Engine.MLX5.NoInlineSend })),
	newKey("mlx5.cqe_compression", "", boolean, func(s *settings) *bool { return &s.Engine.MLX5.CQECompression }),
	newKey("mlx5.striding_rq", "", boolean, func(s *settings) *bool { return &s.Engine.MLX5.StridingRQ }),
}

var tables = []string{"xdp", "mlx5"}

type key struct {
	name    string
	flag    string // that overrides it, if any
	read    func(*settings, value) error
	copy    func(to, from *settings)
	differs func(a, b *settings) bool
}

func newKey[T any](name, flag string, read func(value) (T, error), field func(*settings) *T) key {
	return key{
		name: name, flag: flag,
		read: func(s *settings, v value) (err error) {
			*field(s), err = read(v)
			return err
		},
		copy:    func(to, from *settings) { *field(to) = *field(from) },
		differs: func(a, b *settings) bool { return !reflect.DeepEqual(field(a), field(b)) },
	}
}

// both makes one key that sets two fields.
func both(first, second key) key {
	return key{
		name: first.name,
		read: func(s *settings, v value) error { return cmp.Or(first.read(s, v), second.read(s, v)) },
		copy: func(to, from *settings) {
			first.copy(to, from)
			second.copy(to, from)
		},
		differs: func(a, b *settings) bool { return first.differs(a, b) || second.differs(a, b) },
	}
}

// NeedRestart lists the keys in which two configurations differ, apart from the
// flows and overlap, which a reload applies.
func NeedRestart(running, loaded daemon.Config) (names []string) {
	loaded.Engine.Overlap = running.Engine.Overlap
	if slices.Equal(running.Interfaces(), loaded.Interfaces()) { // whichever of the two keys names them
		loaded.Engine.Interface = running.Engine.Interface
		loaded.Engine.Interfaces = running.Engine.Interfaces
	}
	for _, k := range keys {
		if k.differs(&running, &loaded) {
			names = append(names, k.name)
		}
	}
	return names
}
