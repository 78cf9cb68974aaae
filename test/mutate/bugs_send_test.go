package mutate_test

var (
	inPlace    = []string{"test/conformance TwiceInABatch|InPlaceOnTheSoftwareNIC"}
	onAFXDP    = []string{"internal/backend/afxdp/xsk Exchange"}
	rewriting  = []string{"internal/wire/header Runs"}
	exchanging = []string{"internal/backend/mlx5/ring Exchange"}
)

var _ = plant(
	// Frames that change sides.
	bug{"the card goes on receiving into a frame being sent", "backend/mlx5/ring/exchange.go", "SegmentSize).addr = be64(uint64(free))", "SegmentSize).addr = be64(uint64(frame))", exchanging},
	bug{"a row of frames is not reposted", "backend/mlx5/ring/exchange.go", "entries[i].addr = be64(uint64(free))", "_ = entries", exchanging},
	bug{"an exchanged frame's entry is forgotten", "backend/mlx5/ring/exchange.go", "slots[index.Index(free)] = slot", "_ = slot", exchanging},
	bug{"a frame is given away twice", "backend/mlx5/ring/exchange.go", " || frames[slots[at]] != frame", "", exchanging},
	bug{"the fill ring gets a frame being sent", "backend/afxdp/xsk/rx.go", "*entry = uint64(r.Buffers[slot] - q.base)", "", onAFXDP},
	bug{"the headroom is sent", "backend/afxdp/xsk/rx.go", "r.Frames[slot].Offset += uint16(frame - chunk)", "", onAFXDP},
	bug{"a kept packet is written over", "wire/header/inplace.go", "(packet.ViaKernel|packet.Kept)", "packet.ViaKernel", inPlace},
	bug{"a used-up packet is kept", "datapath/loop/batch.go", "d.Flags&packet.Kept != 0 || header.IsSpent(d)", "d.Flags&packet.Kept != 0 || header.IsSpent(d) && false", inPlace},

	// Headers.
	bug{"the vector loop writes over a kept packet", "wire/header/run_amd64.s", "TESTB   $(const_viaKernelFlag|const_keptFlag)", "TESTB   $(const_viaKernelFlag)", rewriting},
	bug{"ECN is kept with the DSCP", "wire/header/forward.go", "dscpMask = 0xfc", "dscpMask = 0xff", inPlace},
	bug{"a kept source leaves the old IP checksum", "wire/header/forward.go", "l.inner.sum = packet.Fold(packet.Sum(ip[:packet.IPv4Size], 0))", "", inPlace},

	// Destinations.
	bug{"a destination keeps its first route", "datapath/send/destination.go", " || p.epochs != s.epochs()", " || p.ring == nil", inPlace},
	bug{"a dead neighbour passes for an unknown one", "host/route/cache.go", "return spec, 0, Dead", "return spec, 0, Unknown", inPlace},
	bug{"failed frames count as sent", "hw/sendring/account.go", "r.retire(end, false)", "r.retire(end, true)", inPlace},
	bug{"a lost ring's frames stay queued", "datapath/send/port.go", "old.Fail(old.Posted)", "old.Failed += uint64(old.Posted - old.Done)", inPlace},
)
