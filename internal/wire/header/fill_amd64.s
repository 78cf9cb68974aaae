#include "go_asm.h"
#include "textflag.h"

// AX counts frames. For each, DI is the frame and then its payload, SI the
// payload's source and CX its length. Lengths fall in few classes, each copied
// with overlapping moves, because a mispredicted branch costs more than a frame.
TEXT ·fillFrames(SB), NOSPLIT, $0-56
	MOVQ    plan+0(FP), R8
	MOVQ    buffers+8(FP), R9
	MOVQ    frames+16(FP), R10
	MOVQ    payloads_base+24(FP), R11
	MOVQ    fillPlan_head(R8), AX
	VMOVDQU (AX), Y0
	VMOVDQU 32(AX), Y1
	MOVQ    fillPlan_size(R8), R12
	MOVQ    fillPlan_lengthAt(R8), R13
	MOVQ    fillPlan_described(R8), R14
	MOVQ    fillPlan_lengthExtra(R8), R15
	XORL    AX, AX

	PCALIGN $32
next:
	MOVQ    8(R11), CX
	CMPQ    CX, fillPlan_most(R8)
	JGT     done
	MOVQ    (R11), SI
	MOVQ    (R9)(AX*8), DI
	VMOVDQU Y0, (DI)
	VMOVDQU Y1, 32(DI)

	LEAQ (R14)(CX*1), BX
	MOVQ BX, (R10)(AX*8)

	LEAL (R15)(CX*1), BX
	ROLW $8, BX
	MOVW BX, (DI)(R13*1)

	// UDP's length, and the pseudo-header's sum with its carry added back.
	ADDQ   R12, DI
	LEAL   8(CX), BX
	SHLL   $16, BX
	MOVL   fillPlan_pseudoSum(R8), DX
	ADDW   CX, DX
	ADCL   DX, BX
	BSWAPL BX
	MOVL   BX, -4(DI)

	LEAQ    -16(CX), BX
	CMPQ    BX, $16
	JHI     other
	VMOVDQU (SI), X2
	VMOVDQU (SI)(BX*1), X3
	VMOVDQU X2, (DI)
	VMOVDQU X3, (DI)(BX*1)

copied:
	ADDQ $24, R11
	INCQ AX
	CMPQ AX, payloads_len+32(FP)
	JLT  next

done:
	MOVQ AX, ret+48(FP)
	VZEROUPPER
	RET

other:
	JLT  under16
	SUBQ $32, CX // where the last move starts
	CMPQ CX, $96
	JGT  long

	// Up to 128 bytes are left: four moves, none starting after the last.
last128:
	MOVL    $32, BX
	CMPQ    CX, BX
	CMOVQLT CX, BX
	MOVL    $64, DX
	CMPQ    CX, DX
	CMOVQLT CX, DX
	VMOVDQU (SI), Y2
	VMOVDQU (SI)(BX*1), Y3
	VMOVDQU (SI)(DX*1), Y4
	VMOVDQU (SI)(CX*1), Y5
	VMOVDQU Y2, (DI)
	VMOVDQU Y3, (DI)(BX*1)
	VMOVDQU Y4, (DI)(DX*1)
	VMOVDQU Y5, (DI)(CX*1)
	ADDQ    $24, R11
	INCQ    AX
	CMPQ    AX, payloads_len+32(FP)
	JLT     next
	JMP     done

	// One move brings the frame to a boundary, so that no store splits a line.
long:
	VMOVDQU (SI), Y2
	VMOVDQU Y2, (DI)
	MOVL    DI, BX
	NEGL    BX
	ANDL    $31, BX
	ADDQ    BX, SI
	ADDQ    BX, DI
	SUBQ    BX, CX
	CMPQ    CX, $96
	JLE     last128

by96:
	VMOVDQU (SI), Y2
	VMOVDQU 32(SI), Y3
	VMOVDQU 64(SI), Y4
	VMOVDQU Y2, (DI)
	VMOVDQU Y3, 32(DI)
	VMOVDQU Y4, 64(DI)
	ADDQ    $96, SI
	ADDQ    $96, DI
	SUBQ    $96, CX
	CMPQ    CX, $96
	JGT     by96
	JMP     last128

under16:
	CMPQ CX, $8
	JLT  under8
	MOVQ (SI), BX
	MOVQ -8(SI)(CX*1), DX
	MOVQ BX, (DI)
	MOVQ DX, -8(DI)(CX*1)
	JMP  copied

under8:
	DECQ CX
	JLT  copied
	MOVB (SI)(CX*1), BX
	MOVB BX, (DI)(CX*1)
	JMP  under8
