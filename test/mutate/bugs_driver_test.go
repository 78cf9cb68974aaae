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
	bug{"vector port in host order", "backend/mlx5/ring/vector_amd64.s", "MOVBLZX 1(DX)(R12*1), DX", "MOVBLZX (DX)(R12*1), DX", ring},

	// Ownership.
	bug{"owner bit never flips", "backend/mlx5/ring/cq.go", "min(n&uint32(q.Size), 1)", "0", ring},
	bug{"new entries not marked invalid", "backend/mlx5/ring/cq.go", "entries[i].opOwn = cqeInvalid << 4", "entries[i].opOwn = 0", ring},
	bug{"invalid opcode taken", "hw/mmio/mmio_amd64.s", "JAE     done", "JA      done", mmio},
	bug{"one of eight owners unchecked", "hw/mmio/mmio_amd64.s", "CMPB 511(SI), BX", "CMPB 447(SI), BX", mmio},
	bug{"compressed slots left valid", "backend/mlx5/ring/unpack.go", "slots[i].opOwn = cqeInvalid << 4", "_ = i", driver},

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
	bug{"quick path reads past its bounds check", "backend/afxdp/filter/quick.go", "asm.Add.Imm(asm.R1, length)", "asm.Add.Imm(asm.R1, length-packet.UDPSize)", xdp},
	bug{"shared entry deleted", "backend/steering.go", "return n == 1", "return n >= 1", counts},
	bug{"refused entry forgotten", "backend/steering.go", "s.stale[entry] = true", "", counts},
	bug{"overrun forgotten by a reset", "backend/mlx5/repair.go", "if kind == rebuild {", "if kind != noRepair {", repair},
	bug{"unpolled packets not counted", "backend/mlx5/repair.go", "t.discarded += uint64(n)", "", repair},

	// Trust and counts.
	bug{"one checksum bit is enough", "backend/mlx5/ring/quick.go", "e.valid&sumsOK != sumsOK", "e.valid&sumsOK == 0", ring},
	bug{"vector skips the outer checksum", "backend/mlx5/ring/vector_amd64.s", "JA           done", "NOP", ring},
	bug{"vector skips the outer datagram's length", "backend/mlx5/ring/vector_amd64.s", "THIRD_WINDOW; OUTER_DATAGRAM", "THIRD_WINDOW", ring},
	bug{"vector overlooks a tunnelled datagram's port", "backend/mlx5/ring/vector_amd64.s", "ALIKE_IN(3, Y3, Y4)", "", ring},
	bug{"vector overlooks the key", "backend/mlx5/ring/vector_amd64.s", "ALIKE_IN(2, Y15, Y2)", "", ring},
	bug{"vector trusts an outer UDP checksum", "backend/mlx5/ring/layout.go", "field(plainUDPAt+6, 0xffff, 0)", "", ring},
	bug{"vector opens a tunnel on a neighbouring port", "backend/mlx5/ring/shape.go", "0xff, uint8(port)}", "0, 0}", ring},
	bug{"lone packet keeps an old table's flow", "backend/mlx5/ring/lone.go", "port != l.port || rules != l.rules", "port != l.port", ring},
	bug{"lone packet ignores the owner bit", "backend/mlx5/ring/cq.go", " && last&1 == q.owner(n)", "", ring},
	bug{"compressed packets keep the title's size", "backend/mlx5/ring/unpack.go", "cqes[i].byteCnt = count", "_ = count", ring},
	bug{"lone packet taken out of turn", "backend/mlx5/ring/rx.go", "!e.completes(q.finished) || ", "", ring},
	bug{"burst taken out of turn", "backend/mlx5/ring/rx.go", "!last.completes(q.finished-1)", "false", ring},
	bug{"vector takes a failed completion", "backend/mlx5/ring/vector_amd64.s", "ANDL $0x0f, BX", "NOP", ring},
	bug{"backlog skips what the vector left", "backend/mlx5/ring/rx.go", "cq.consumed += uint32(taken)", "cq.consumed += full", ring},
	bug{"short turns never timed", "datapath/loop/clock.go", " && w.untimed < fewestTimed", "", loop},
	bug{"vector keeps the first port's flow", "backend/mlx5/ring/vector_amd64.s", "ALIKE_IN(1, Y10, Y11)", "", ring},
	bug{"VLAN priority matched", "backend/mlx5/uverbs/flow.go", "(m.vlan != 0)&vlanIDMask)", "(m.vlan != 0))", rules},
	bug{"panicked batch not counted", "datapath/loop/dispatch.go", "t.batch.dropRest(drop.HandlerPanic)", "", loop},
	bug{"sorted flows overlap", "datapath/loop/sort.go", "free+len(descs)-i", "free+len(descs)-i-2", loop},
)
