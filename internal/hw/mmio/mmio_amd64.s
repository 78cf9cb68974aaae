#include "textflag.h"

// amd64 keeps stores in order, to non-cached memory too, and loads before
// later accesses. Being calls, these also keep the compiler in order.

TEXT ·Ring(SB), NOSPLIT, $0-32
	MOVQ record+0(FP), AX
	MOVL value+8(FP), BX
	MOVQ register+16(FP), CX
	MOVQ bell+24(FP), DX
	MOVL BX, (AX)
	MOVQ DX, (CX)
	RET

TEXT ·Owned(SB), NOSPLIT, $0-32
	MOVQ cqes+0(FP), SI
	MOVQ n+8(FP), CX
	MOVL owner+16(FP), DX
	XORL AX, AX
	LEAL 0x20(DX), BX // nearly all are plain received packets: take those by eights
	LEAQ -8(CX), DI
	JMP  test8

next8:
	CMPB 63(SI), BX
	JNE  test
	CMPB 127(SI), BX
	JNE  test
	CMPB 191(SI), BX
	JNE  test
	CMPB 255(SI), BX
	JNE  test
	CMPB 319(SI), BX
	JNE  test
	CMPB 383(SI), BX
	JNE  test
	CMPB 447(SI), BX
	JNE  test
	CMPB 511(SI), BX
	JNE  test
	ADDQ $512, SI
	ADDQ $8, AX

test8:
	CMPQ AX, DI
	JLE  next8
	JMP  test

next:
	MOVBLZX 63(SI), BX
	CMPL    BX, $0xf0 // opcode 15: never written
	JAE     done
	ANDL    $1, BX
	CMPL    BX, DX
	JNE     done
	ADDQ    $64, SI
	INCQ    AX

test:
	CMPQ AX, CX
	JLT  next

done:
	MOVQ AX, ret+24(FP)
	RET

TEXT ·Prefetch(SB), NOSPLIT, $0-24
	MOVQ addrs_base+0(FP), SI
	MOVQ addrs_len+8(FP), CX
	LEAQ (SI)(CX*8), DI
	LEAQ -64(DI), DX
	JMP  test8

next8:
	MOVQ       0(SI), AX
	PREFETCHT0 (AX)
	MOVQ       8(SI), AX
	PREFETCHT0 (AX)
	MOVQ       16(SI), AX
	PREFETCHT0 (AX)
	MOVQ       24(SI), AX
	PREFETCHT0 (AX)
	MOVQ       32(SI), AX
	PREFETCHT0 (AX)
	MOVQ       40(SI), AX
	PREFETCHT0 (AX)
	MOVQ       48(SI), AX
	PREFETCHT0 (AX)
	MOVQ       56(SI), AX
	PREFETCHT0 (AX)
	ADDQ       $64, SI

test8:
	CMPQ SI, DX
	JLE  next8
	JMP  test

next:
	MOVQ       (SI), AX
	PREFETCHT0 (AX)
	ADDQ       $8, SI

test:
	CMPQ SI, DI
	JB   next
	RET
