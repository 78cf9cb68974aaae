#include "textflag.h"

TEXT ·repeatLine(SB), NOSPLIT, $0-72
	MOVQ      first+0(FP), DI
	MOVQ      stride+8(FP), DX
	MOVQ      headerSize+16(FP), R8
	MOVQ      length+24(FP), R9
	MOVQ      payloads_base+40(FP), SI
	MOVQ      payloads_len+48(FP), CX
	MOVQ      frames+32(FP), R10
	MOVBQZX   4(R10), R11 // in two loads, as it was just stored
	MOVL      (R10), AX
	SHLQ      $32, R11
	ORQ       AX, R11
	VMOVDQU64 (DI), Z16

	// Z17 will hold a payload's first 16 bytes and its last 16. Z18 says where in it
	// each byte of the line is, and K1 which of them are the payload's.
	VMOVDQU64    ·lineOffsets(SB), Z18
	VPBROADCASTB R8, Z19
	VPCMPUB      $5, Z19, Z18, K1
	VPSUBB       Z19, Z18, Z18
	KSHIFTLQ     $16, K1, K2
	MOVL         $32, AX
	SUBL         R9, AX
	VPBROADCASTB AX, Z19
	VPADDB       Z19, Z18, K2, Z18
	XORL         AX, AX
	JMP          test

	PCALIGN $64
next:
	CMPQ         8(SI), R9
	JNE          done
	MOVQ         (SI), BX
	VMOVDQU64    (BX), X17
	VINSERTI32X4 $1, -16(BX)(R9*1), Y17, Y17
	VMOVDQA64    Z16, Z19
	VPERMB       Z17, Z18, K1, Z19
	ADDQ         DX, DI
	VMOVDQU64    Z19, (DI)
	MOVQ         R11, 8(R10)(AX*8)
	ADDQ         $24, SI
	INCQ         AX

test:
	CMPQ AX, CX
	JLT  next

done:
	MOVQ AX, ret+64(FP)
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
