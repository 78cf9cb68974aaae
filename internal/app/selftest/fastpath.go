package selftest

import (
	"fmt"

	"github.com/millrace-io/millrace/internal/backend/mlx5"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// streamSize takes every ring, a striding one too, more than once around.
const streamSize = 24 * batchSize

// fastPathChecks try each feature alone, and then all together.
func fastPathChecks() (checks []check) {
	for _, f := range []struct {
		name, feature string
		turnOn        func(*mlx5.Options)
	}{
		{"plain", "", func(*mlx5.Options) {}},
		{"multi_packet", "multi_packet_send", func(o *mlx5.Options) { o.NoMultiPacket = false }},
		{"inline", "inline_send", func(o *mlx5.Options) { o.NoMultiPacket, o.InlineSend = false, true }},
		{"compression", "cqe_compression", func(o *mlx5.Options) { o.CQECompression = true }},
		{"striding", "striding_rq", func(o *mlx5.Options) { o.StridingRQ = true }},
		{"relaxed_ordering", "relaxed_ordering", func(o *mlx5.Options) { o.NoRelaxedOrdering = false }},
		{"end_padding", "end_padding", func(o *mlx5.Options) { o.NoEndPadding = false }},
		{"two_queues", "", func(o *mlx5.Options) { o.ReceiveQueues = 2 }},
		{"vector", "vector", func(o *mlx5.Options) { o.NoVector = false }},
		{"together", "", func(o *mlx5.Options) { *o = mlx5.Options{InlineSend: true, CQECompression: true, StridingRQ: true} }},
	} {
		s := setup{1, mlx5.Options{NoMultiPacket: true, NoRelaxedOrdering: true, NoVector: true, NoEndPadding: true}}
		f.turnOn(&s.Options)
		checks = append(checks, check{name: "path_" + f.name, setup: s, run: func(r *rig) (string, error) { return r.checkPath(f.feature) }})
	}
	return checks
}

func (r *rig) checkPath(feature string) (string, error) {
	if feature == "vector" && !r.has(feature) {
		return "", untried("the processor lacks the instructions")
	} else if feature != "" && !r.has(feature) {
		return "", untried("the card or the kernel does not offer it")
	}
	if err := r.stream(streamSize); err != nil {
		return "", err
	}
	detail := fmt.Sprintf("%d frames came back intact", streamSize)
	switch {
	case feature == "cqe_compression" && !r.RX(0).SawCompression():
		return "", untried(detail + ", but the card compressed none; by default it does so only when PCIe is busy")
	case feature == "relaxed_ordering":
		detail += "; the kernel does not say whether the card uses it"
	}
	return detail, nil
}

// stream loops batches of equal small frames, which a card may compress and the
// vector path takes, in turn with batches of many sizes and both families.
func (r *rig) stream(frames int) error {
	largest := min(r.card.Physical.MTU, 1500) - packet.IPv6Size - packet.UDPSize
	for first := 0; first < frames; first += batchSize {
		batch := make([]probe, batchSize)
		for i := range batch {
			s, size := plain4, payloadSize
			if n := first + i; first/batchSize%2 == 1 {
				s.srcPort = srcPort + uint16(i) // which spreads them over the queues
				s.v6, size = n%5 == 0, payloadSize+n*53%max(1, largest-payloadSize+1)
			}
			batch[i], _ = r.engineFrame(s, size, sendring.NoOffload)
		}
		for i, a := range r.loop(batch...) {
			if err := r.delivered(a, batch[i]); err != nil {
				return fmt.Errorf("frame %d, of %d bytes: %w", first+i+1, len(batch[i].bytes), err)
			}
		}
	}
	return nil
}
