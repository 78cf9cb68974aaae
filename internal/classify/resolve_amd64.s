#include "go_asm.h"
#include "textflag.h"

#define DESC     SI
#define END      DI
#define ADDRS_AT R8
#define MASK     R9
#define SCOPE    R10
#define PAGES    R11
#define LASTPAGE R12
#define PORT     R13
#define GOLDEN   R15
#define FLOWS    BX
#define ADDRS    CX

// func resolveGroup4(descs []packet.Desc, addrsAt uintptr, mask uint64, s scope, pages []*hashPage) (n int, flows uint32)
TEXT ·resolveGroup4(SB), NOSPLIT, $0-84
	MOVQ    descs_base+0(FP), DESC
	MOVQ    descs_len+8(FP), END
	IMULQ   $desc__size, END
	ADDQ    DESC, END
	MOVQ    addrsAt+24(FP), ADDRS_AT
	MOVQ    mask+32(FP), MASK
	MOVQ    s+40(FP), SCOPE
	MOVQ    pages_base+48(FP), PAGES
	MOVQ    pages_len+56(FP), LASTPAGE
	DECQ    LASTPAGE
	MOVQ    $const_golden, GOLDEN
	XORL    FLOWS, FLOWS
	MOVQ    desc_Frame(DESC), AX
	MOVWLZX addrsAndPorts_dstPort(AX)(ADDRS_AT*1), PORT
	PCALIGN $32

packet:
	MOVQ desc_Frame(DESC), AX
	CMPW addrsAndPorts_dstPort(AX)(ADDRS_AT*1), PORT
	JNE  done
	MOVQ addrsAndPorts_addrs(AX)(ADDRS_AT*1), ADDRS
	ANDQ MASK, ADDRS

	// hash4
	MOVQ ADDRS, AX
	XORQ SCOPE, AX
	MULQ GOLDEN
	XORL DX, AX

	// chain
	MOVBLZX AX, DX
	SHRL    $8, AX
	ANDL    LASTPAGE, AX
	MOVQ    (PAGES)(AX*8), AX
	MOVQ    hashPage_buckets(AX)(DX*8), AX

compare:
	CMPQ (leaf_key+key_addrs)(AX), ADDRS
	JNE  follow
	CMPQ leaf_scope(AX), SCOPE
	JNE  follow
	MOVL leaf_value(AX), AX
	MOVW AX, desc_Flow(DESC)
	ORL  AX, FLOWS
	ADDQ $desc__size, DESC
	CMPQ DESC, END
	JB   packet

done:
	SUBQ descs_base+0(FP), DESC
	SHRQ $5, DESC               // a Desc has 32 bytes
	MOVQ DESC, n+72(FP)
	MOVL FLOWS, flows+80(FP)
	RET

follow:
	MOVQ  leaf_next(AX), AX
	TESTQ AX, AX
	JNE   compare
	JMP   done
