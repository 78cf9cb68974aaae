package mutate_test

var (
	ring   = []string{"internal/backend/mlx5/ring", "internal/backend/mlx5"}
	driver = []string{"internal/backend/mlx5"}
	send   = []string{"internal/backend/mlx5 Send|ErrorCompletion"}
	verbs  = []string{"internal/backend/mlx5/uverbs"}
	rules  = []string{"internal/backend/mlx5 Rule"}
	xdp    = []string{"internal/backend/afxdp/filter"}
	counts = []string{"internal/backend Steering"}
	repair = []string{"internal/backend/mlx5 Restart|Reset"}
	mmio   = []string{"internal/hw/mmio"}
	mem    = []string{"internal/hw/mem"}
	loop   = []string{"internal/datapath/loop", "engine Order|Handler", "test/conformance TestSoftwareNIC"}
)

var _ = plant(
	// Byte order.
	bug{"length in host order", "backend/mlx5/ring/rx.go", "size := be32(e.byteCnt)", "size := e.byteCnt", ring},
	bug{"receive key in host order", "backend/mlx5/ring/rx.go", "be32(uint32(q.Room)), be32(q.LKey)", "be32(uint32(q.Room)), q.LKey", driver},
	bug{"send counter in host order", "backend/mlx5/ring/tx.go", "int(be16(e.wqeCounter))", "int(e.wqeCounter)", send},
	bug{"rule's port in host order", "backend/mlx5/uverbs/flow.go", "be.PutUint16(value.dstPort", "binary.LittleEndian.PutUint16(value.dstPort", rules},
	bug{"vector port in host order", "backend/mlx5/ring/vector_amd64.s", "MOVBLZX 1(DX)(R12*1), R15", "MOVBLZX (DX)(R12*1), R15", ring},

	// Ownership.
	bug{"owner bit never flips", "backend/mlx5/ring/cq.go", "min(n&uint32(q.Size), 1)", "0", ring},
	bug{"new entries not marked invalid", "backend/mlx5/ring/cq.go", "entries[i].opOwn = cqeInvalid << 4", "entries[i].opOwn = 0", ring},
	bug{"invalid opcode taken", "hw/mmio/mmio_amd64.s", "JAE     done", "JA      done", mmio},
	bug{"one of eight owners unchecked", "hw/mmio/mmio_amd64.s", "CMPB 511(SI), BX", "CMPB 447(SI), BX", mmio},
	bug{"compressed slots left valid", "backend/mlx5/ring/unpack.go", "mem.At[cqe](cq.addr(cq.consumed)).opOwn = cqeInvalid << 4", "", driver},

	// Off by one.
	bug{"one entry too many posted", "backend/mlx5/ring/rx.go", "q.finished+uint32(q.WQ.Size)", "q.finished+uint32(q.WQ.Size)+1", ring},
	bug{"largest frame refused", "backend/mlx5/ring/rx.go", "size <= uint32(q.Room)", "size < uint32(q.Room)", ring},
	bug{"blocks rounded down", "backend/mlx5/ring/tx.go", "(segments + segmentsPerBlock - 1) / segmentsPerBlock", "max(1, segments/segmentsPerBlock)", send},
	bug{"empty data segment", "backend/mlx5/ring/tx.go", "if len(frame) > size {", "if len(frame) >= size {", send},
	bug{"eight owners past the end", "hw/mmio/mmio_amd64.s", "LEAQ -8(CX), DI", "LEAQ -7(CX), DI", mmio},
	bug{"completion queue doubled", "backend/mlx5/uverbs/queues.go", "cqe: uint32(r.Size - 1)", "cqe: uint32(r.Size)", driver},
	bug{"last stride overlooked", "backend/mlx5/ring/unpack.go", "u.stride >= Strides", "u.stride > Strides", ring},

	// Early reuse.
	bug{"frames reposted before delivery", "backend/mlx5/ring/rx.go", "rules := b.Rules.Load()", "q.Recycle()\nrules := b.Rules.Load()", ring},
	bug{"kept frame stays in the ring", "backend/mlx5/ring/rx.go", "q.place(int(q.slots[q.Pool.Index(d.Frame)]), spare)", "", driver},
	bug{"send frames freed at the doorbell", "backend/mlx5/ring/tx.go", ".flags = wantCQE", ".flags = wantCQE\nr.Sent += uint64(r.Flushed - r.Done)\nr.Done = r.Flushed", send},
	bug{"ticket works twice", "hw/mem/pool.go", "p.releases[t.frame]++", "", mem},
	bug{"held frames unmapped", "hw/mem/pool.go", " || len(p.spare)+len(p.returned) < p.spares", "", mem},
	bug{"packet kept twice", "datapath/loop/batch.go", "d == nil || d.Flags&packet.Kept != 0", "d == nil", loop},

	// Doorbells and their order.
	bug{"send doorbell in the receive word", "backend/mlx5/ring/tx.go", "mmio.Ring(q.SQ.record(recordSend)", "mmio.Ring(q.SQ.record(recordReceive)", send},
	bug{"arming in the consumer's word", "backend/mlx5/ring/cq.go", "mmio.Ring(q.record(recordArm)", "mmio.Ring(q.record(recordConsumed)", ring},
	bug{"half a doorbell", "hw/mmio/mmio_amd64.s", "MOVQ DX, (CX)", "MOVL DX, (CX)", mmio},
	bug{"doorbell before its record", "hw/mmio/mmio_amd64.s", "MOVL BX, (AX)\n\tMOVQ DX, (CX)", "MOVQ DX, (CX)\n\tMOVL BX, (AX)", mmio},
	bug{"entries reposted before completions are freed", "backend/mlx5/ring/rx.go", "q.CQ.publish()\n\tif !q.failed", "defer q.CQ.publish()\n\tif !q.failed", ring},
	bug{"send completions never freed", "backend/mlx5/ring/tx.go", "q.CQ.publish()", "", send},
	bug{"arm sequence stands still", "backend/mlx5/ring/rx.go", "q.CQ.events++", "", driver},

	// Wraps.
	bug{"consumer not cut to 24 bits", "backend/mlx5/ring/cq.go", "be32(q.consumed&counterMask)", "be32(q.consumed)", ring},
	bug{"arm sequence not cut to 2 bits", "backend/mlx5/ring/cq.go", "q.events&3<<28", "q.events<<28", ring},
	bug{"send index not cut to 16 bits", "backend/mlx5/ring/tx.go", "uint32(uint16(q.blocks))<<8", "q.blocks<<8", ring},
	bug{"drop counter not widened", "backend/mlx5/counters.go", "uint64(now - c.last)", "uint64(now) - uint64(c.last)", driver},
	bug{"clock not masked", "backend/mlx5/uverbs/clock.go", "(ticks - cycles) & mask", "ticks - cycles", verbs},

	// Rules and repairs.
	bug{"quick path reads past its bounds check", "backend/afxdp/filter/program.go", "asm.Add.Imm(asm.R1, udp+packet.UDPSize)", "asm.Add.Imm(asm.R1, udp)", xdp},
	bug{"shared entry deleted", "backend/steering.go", "return n == 1", "return n >= 1", counts},
	bug{"refused entry forgotten", "backend/steering.go", "s.stale[entry] = true", "", counts},
	bug{"overrun forgotten by a reset", "backend/mlx5/repair.go", "if kind == rebuild {", "if kind != noRepair {", repair},
	bug{"unpolled packets not counted", "backend/mlx5/repair.go", "t.discarded += uint64(n)", "", repair},

	// Trust and counts.
	bug{"one checksum bit is enough", "backend/mlx5/ring/quick.go", "e.valid&sumsOK != sumsOK", "e.valid&sumsOK == 0", ring},
	bug{"vector skips the outer checksum", "backend/mlx5/ring/vector_amd64.s", "CHECK_512; CHECK_OUTER_SUM", "CHECK_512", ring},
	bug{"AVX2 skips the outer checksum", "backend/mlx5/ring/vector_amd64.s", "GATHER_GRE_256; COMPARE_256; CHECK_OUTER_SUM", "GATHER_GRE_256; COMPARE_256", ring},
	bug{"AVX2 skips the outer checksum of alike frames", "backend/mlx5/ring/vector_amd64.s", "ALIKE_256; COMPARE_256; CHECK_OUTER_SUM", "ALIKE_256; COMPARE_256", ring},
	bug{"vector keeps the first port's flow", "backend/mlx5/ring/vector_amd64.s", "JNE     lookup;", "NOP;", ring},
	bug{"VLAN priority matched", "backend/mlx5/uverbs/flow.go", "mask.vlanTag[:], 0xfff)", "mask.vlanTag[:], 0xffff)", rules},
	bug{"panicked batch not counted", "datapath/loop/dispatch.go", "t.counters.Drops[drop.HandlerPanic] += uint64(len(b.descs))", "", loop},
	bug{"sorted flows overlap", "datapath/loop/sort.go", "free+len(descs)-i", "free+len(descs)-i-2", loop},
)
