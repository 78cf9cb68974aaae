#include "go_asm.h"
#include "textflag.h"

// AX counts frames, and R11 is the run's Left. For each packet, BX is its Desc,
// SI its received headers, CX its payload's length and DI the new frame.
TEXT ·rewriteFrames(SB), NOSPLIT, $0-24
	MOVQ    w+0(FP), R8
	MOVQ    job+8(FP), R9
	MOVQ    rewriteJob_run(R9), R10
	MOVQ    Run_Descs(R10), R15
	MOVQ    Run_Left(R10), R11
	MOVQ    rewriteJob_described(R9), R12
	MOVL    rewriteJob_firstID(R9), R13
	VMOVDQU rewrite_mask(R8), Y3
	VMOVDQU rewrite_low(R8), Y4
	VMOVDQU rewrite_span(R8), Y5
	VMOVDQU rewrite_shuffle(R8), Y6
	VMOVDQU rewrite_keep(R8), Y7
	VMOVDQU rewrite_constant(R8), Y8
	VMOVDQU rewrite_middle(R8), X9
	VMOVDQU ·spending(SB), Y10
	VMOVDQU ·spending+32(SB), Y11
	XORL    AX, AX

	PCALIGN $32
next:
	TZCNTQ R11, BX
	SHLL   $5, BX
	ADDQ   R15, BX

	// Only IPv4 with no options has a header of 20 bytes.
	MOVWLZX const_descIPAt(BX), SI
	MOVWLZX (const_descIPAt+2)(BX), DX
	SUBL    SI, DX
	CMPL    DX, $20
	JNE     done
	TESTB   $(const_viaKernelFlag|const_keptFlag), const_descFlags(BX)
	JNE     done
	MOVWLZX const_descPayloadLen(BX), CX
	CMPQ    CX, rewriteJob_maxPayload(R9)
	JGT     done
	SUBL    $const_bareIPAt, SI
	CMPL    SI, rewrite_maxOffset(R8)
	JHI     done

	// From here SI is where a bare frame with this datagram would start.
	MOVQ        SI, DX
	MOVQ        (BX), R14
	ADDQ        R14, SI
	VMOVDQU     (SI), X0
	VINSERTI128 $1, 26(SI), Y0, Y0
	VPAND       Y3, Y0, Y1
	VPSUBW      Y4, Y1, Y1
	VPSUBUSW    Y5, Y1, Y1
	VPTEST      Y1, Y1
	JNE         done

	MOVQ  rewriteJob_buffers(R9), DI
	TESTQ DI, DI
	JNE   copying
	MOVQ  SI, DI
	MOVQ  R14, Run_Received(R10)(AX*8)
	VPAND (BX), Y10, Y1
	VPOR  Y11, Y1, Y1
	VMOVDQU Y1, (BX)
	SHLQ  $48, DX

write:
	MOVQ $const_BareOutgoing, BX
	ADDQ CX, DX
	ADDQ BX, DX
	MOVQ DX, (R12)(AX*8)

	// The pseudo-header's sum, in DX. It is the same in either byte order.
	MOVQ    26(SI), DX
	ANDQ    rewrite_keptAddresses(R8), DX
	MOVWLZX 38(SI), BX
	ADDQ    rewrite_sum(R8), BX
	ADDQ    BX, DX
	ADCQ    $0, DX
	RORXQ   $32, DX, BX
	ADDQ    BX, DX
	SHRQ    $32, DX
	RORXL   $16, DX, BX
	ADDL    BX, DX
	SHRL    $16, DX

	// The IP length and identification.
	ADDL   $28, CX
	SHLL   $16, CX
	MOVW   R13, CX
	BSWAPL CX
	ADDL   rewrite_idStep(R8), R13

	VPSHUFB      Y6, Y0, Y0
	VPAND        Y7, Y0, Y0
	VPOR         Y8, Y0, Y0
	VMOVDQU      X0, (DI)
	VMOVDQU      X9, 16(DI)
	MOVL         CX, 16(DI)
	VEXTRACTI128 $1, Y0, 26(DI)
	MOVW         DX, 40(DI)

	INCQ  AX
	BLSRQ R11, R11
	JEQ   done
	CMPQ  AX, rewriteJob_frames(R9)
	JLT   next

done:
	MOVQ R11, Run_Left(R10)
	MOVQ AX, ret+16(FP)
	VZEROUPPER
	RET

copying:
	MOVQ (DI)(AX*8), DI
	XORL DX, DX
	JMP  write
