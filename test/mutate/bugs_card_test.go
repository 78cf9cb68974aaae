package mutate_test

var (
	cardRules = []string{"internal/backend/mlx5 Rule|Lesser|Fragments|Ranges|Tunnels|Place|Move|Matched|VLAN|Multicast"}
	firstCard = []string{"internal/backend/mlx5 Times|Inlining|Several|PortCounts|Virtual|Strange|Region"}
)

var _ = plant(
	// Steering.
	bug{"fragments not ruled out", "backend/mlx5/uverbs/matcher.go", "p.require(0, matchFragmentBit, 1, 0)", "", cardRules},
	bug{"any port includes fragments' port 0", "backend/mlx5/lower.go", "first == 0 && !l.matchers", "false", cardRules},
	bug{"GRE's protocols not named", "backend/mlx5/lower.go", "protocols := otherGREProtocols", "protocols := []uint16{0}", cardRules},
	bug{"range loses its last port", "backend/mlx5/lower.go", "port <= uint(last);", "port < uint(last);", cardRules},
	bug{"VNI in Geneve's field", "backend/mlx5/uverbs/matcher.go", "matchVXLANBit, 24", "matchGeneveBit, 24", cardRules},
	bug{"tunnel parsed on any port", "backend/mlx5/lower.go", "return a.vxlan && usualPort", "return a.vxlan", cardRules},
	bug{"placed rule not ahead", "backend/mlx5/lower.go", "r.priority -= placedLead", "", cardRules},
	bug{"placed multicast comes last", "backend/mlx5/lower.go", "r.match = r.match.Ranked()", "", cardRules},
	bug{"equal rules both installed", "backend/mlx5/rules.go", "if len(t.slots[r.slot]) == 0 {", "if true {", cardRules},
	bug{"own multicast taken again", "backend/mlx5/lower.go", "l.target.Dst.IsMulticast() && l.matchers", "false", cardRules},
	bug{"shared rule counted for one flow", "backend/mlx5/matched.go", "!r.common && !counters[sharer.counter]", "sharer.common", cardRules},

	// The rest of the card.
	bug{"card's clock not corrected", "backend/mlx5/uverbs/wallclock.go", "return card + c.toHost.Load()", "return card", firstCard},
	bug{"clocks compared only once", "backend/mlx5/uverbs/wallclock.go", "since > compareEvery || since < -compareEvery", "since == 0", firstCard},
	bug{"further queues get nothing", "backend/mlx5/rss.go", "turns[tile]++", "", firstCard},
	bug{"cleared port counter wraps", "backend/mlx5/port.go", "if now < last {", "if false {", firstCard},
	bug{"doorbell page cut to 16 bits", "backend/mlx5/uverbs/uar.go", "out.page > math.MaxUint16", "out.page > math.MaxInt32", firstCard},
	bug{"bond across cards accepted", "backend/mlx5/discover/bond.go", "h.sysfs.slot(member.Name) != h.sysfs.slot(members[0].Name)", "false", []string{"internal/backend/mlx5/discover"}},
	bug{"huge pages not populated", "hw/mem/region.go", "if r.populate() {", "if true {", mem},
)
