package ring

import "github.com/millrace-io/millrace/internal/hw/sendring"

func point(segments [][2]uint64, frames []sendring.Outgoing, offload sendring.Offload, addr, stride uint64, lkey uint32) (n int) {
	for segments = segments[:len(frames)]; n < len(frames) && frames[n].Offload == offload; n, addr = n+1, addr+stride {
		segments[n][0], segments[n][1] = be64(uint64(frames[n].Len)<<32|uint64(lkey)), be64(addr)
	}
	return n
}
