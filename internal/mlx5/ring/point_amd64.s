#include "textflag.h"

// Eight frames a turn. Z16 has their lengths and the key, Z17 their addresses;
// two permutations interleave those, and swap the bytes of each field.
TEXT ·pointVector(SB), NOSPLIT, $0-56
	MOVQ         segments+0(FP), DI
	MOVQ         frames+8(FP), SI
	MOVQ         n+16(FP), CX
	VPBROADCASTQ addr+24(FP), Z17
	VPBROADCASTQ stride+32(FP), Z18
	MOVL         lkey+40(FP), AX
	VPBROADCASTD AX, Z19
	VPMULUDQ     ·pointTables+128(SB), Z18, Z20
	VPADDQ       Z20, Z17, Z17
	VPSLLQ       $3, Z18, Z18
	VMOVDQU64    ·pointTables+0(SB), Z20
	VMOVDQU64    ·pointTables+64(SB), Z21
	VPBROADCASTB 4(SI), Z22
	MOVQ         $0x1010101010101010, AX // the offloads' bytes
	KMOVQ        AX, K1
	MOVL         $0xaaaa, AX             // the keys' words
	KMOVW        AX, K2
	XORL         AX, AX
	SUBQ         $8, CX
	JLT          done

next:
	VMOVDQU64 (SI)(AX*8), Z16
	VPCMPB    $4, Z22, Z16, K1, K3
	KORTESTQ  K3, K3
	JNE       done
	VMOVDQA32 Z19, K2, Z16
	VMOVDQA64 Z16, Z23
	VPERMT2B  Z17, Z20, Z16
	VPERMT2B  Z17, Z21, Z23
	VMOVDQU64 Z16, (DI)
	VMOVDQU64 Z23, 64(DI)
	VPADDQ    Z18, Z17, Z17
	ADDQ      $128, DI
	ADDQ      $8, AX
	CMPQ      AX, CX
	JLE       next

done:
	MOVQ AX, ret+48(FP)
	RET
