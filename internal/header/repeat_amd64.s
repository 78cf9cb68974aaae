#include "textflag.h"

TEXT ·repeatLine(SB), NOSPLIT, $0-72
	MOVQ      first+0(FP), DI
	MOVQ      stride+8(FP), DX
	MOVQ      headerSize+16(FP), R8
	MOVQ      length+24(FP), R9
	KMOVQ     mask+32(FP), K1
	MOVQ      payloads_base+40(FP), SI
	MOVQ      payloads_len+48(FP), CX
	NEGQ      R8
	VMOVDQU64 (DI), Z16
	XORL      AX, AX
	JMP       test

	// The load starts before the payload, but touches only the bytes of the mask.
	PCALIGN $32
next:
	CMPQ      8(SI), R9
	JNE       done
	MOVQ      (SI), BX
	VPBLENDMB (BX)(R8*1), Z16, K1, Z17
	ADDQ      DX, DI
	VMOVDQU64 Z17, (DI)
	ADDQ      $24, SI
	INCQ      AX

test:
	CMPQ AX, CX
	JLT  next

done:
	MOVQ AX, ret+64(FP)
	RET
