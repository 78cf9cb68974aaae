#include "textflag.h"

TEXT ·repeatLine(SB), NOSPLIT, $0-80
	MOVQ      first+0(FP), DI
	MOVQ      stride+8(FP), DX
	MOVQ      headerSize+16(FP), R8
	MOVQ      length+24(FP), R9
	KMOVQ     mask+32(FP), K1
	MOVQ      payloads_base+48(FP), SI
	MOVQ      payloads_len+56(FP), CX
	MOVQ      frames+40(FP), R10
	MOVBQZX   4(R10), R11 // in two loads, as it was just stored
	MOVL      (R10), AX
	SHLQ      $32, R11
	ORQ       AX, R11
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
	MOVQ      R11, 8(R10)(AX*8)
	ADDQ      $24, SI
	INCQ      AX

test:
	CMPQ AX, CX
	JLT  next

done:
	MOVQ AX, ret+72(FP)
	RET

TEXT ·repeatShort(SB), NOSPLIT, $0-72
	MOVQ    first+0(FP), DI
	MOVQ    stride+8(FP), DX
	MOVQ    headerSize+16(FP), R8
	MOVQ    length+24(FP), R9
	MOVQ    payloads_base+40(FP), SI
	MOVQ    payloads_len+48(FP), CX
	MOVQ    frames+32(FP), R10
	MOVBQZX 4(R10), R11 // in two loads, as it was just stored
	MOVL    (R10), AX
	SHLQ    $32, R11
	ORQ     AX, R11
	LEAQ    -16(R8)(R9*1), R12
	VMOVDQU (DI), Y0
	VMOVDQU 32(DI), Y1
	XORL    AX, AX
	JMP     test

	PCALIGN $64
next:
	CMPQ    8(SI), R9
	JNE     done
	MOVQ    (SI), BX
	VMOVDQU (BX), X2
	VMOVDQU -16(BX)(R9*1), X3
	ADDQ    DX, DI
	VMOVDQU Y0, (DI)
	VMOVDQU Y1, 32(DI)
	VMOVDQU X2, (DI)(R8*1)
	VMOVDQU X3, (DI)(R12*1)
	MOVQ    R11, 8(R10)(AX*8)
	ADDQ    $24, SI
	INCQ    AX

test:
	CMPQ AX, CX
	JLT  next

done:
	MOVQ AX, ret+64(FP)
	VZEROUPPER
	RET
