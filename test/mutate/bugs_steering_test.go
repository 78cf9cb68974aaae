package mutate_test

var (
	socketRules = []string{"internal/backend/socket"}
	xdpOnVeth   = []string{"internal/backend/afxdp"}
	claimNames  = []string{"internal/host/claim"}
)

var _ = plant(
	bug{"a group is joined for every source", "backend/socket/group.go", "source = r.Src.Addr()", "source = netip.Addr{}", socketRules},
	bug{"a socket stays on its own tile", "backend/socket/place.go", "return d.queues[placed[0].Tile]", "return s.home", socketRules},
	bug{"a prefix of sources is hashed whole", "backend/afxdp/filter/quick.go", "netip.PrefixFrom(ones, length).Masked().Addr()", "ones", xdpOnVeth},
	bug{"a range's last port is not claimed", "host/claim/claim.go", "b.first <= a.last", "b.first < a.last", claimNames},
)
