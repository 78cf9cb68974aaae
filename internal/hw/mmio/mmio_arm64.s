#include "textflag.h"

// Barrier options. A card is in the outer shareable domain.
#define OSHLD $0x1
#define OSH $0x3
#define ST $0xe

TEXT ·Publish(SB), NOSPLIT, $0-12
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	DMB   OSH
	MOVW  R1, (R0)
	RET

TEXT ·Load(SB), NOSPLIT, $0-12
	MOVD  word+0(FP), R0
	MOVWU (R0), R1
	DMB   OSHLD
	MOVW  R1, ret+8(FP)
	RET

TEXT ·Ring(SB), NOSPLIT, $0-32
	MOVD  record+0(FP), R0
	MOVWU value+8(FP), R1
	MOVD  register+16(FP), R2
	MOVD  bell+24(FP), R3
	DMB   OSH
	MOVW  R1, (R0)
	DSB   ST
	MOVD  R3, (R2)
	RET

TEXT ·Owned(SB), NOSPLIT, $0-32
	MOVD  cqes+0(FP), R0
	MOVD  n+8(FP), R1
	MOVWU owner+16(FP), R2
	MOVD  ZR, R3
	B     test

next:
	MOVBU 63(R0), R4
	CMP   $0xf0, R4 // opcode 15: never written
	BHS   done
	AND   $1, R4
	CMP   R2, R4
	BNE   done
	ADD   $64, R0
	ADD   $1, R3

test:
	CMP R1, R3
	BLT next

done:
	DMB  OSHLD // one barrier serves all: every owner byte is read before it
	MOVD R3, ret+24(FP)
	RET

TEXT ·Prefetch(SB), NOSPLIT, $0-24
	MOVD addrs_base+0(FP), R0
	MOVD addrs_len+8(FP), R1
	CBZ  R1, done

next:
	MOVD.P 8(R0), R2
	PRFM   (R2), PLDL1KEEP
	SUB    $1, R1
	CBNZ   R1, next

done:
	RET
