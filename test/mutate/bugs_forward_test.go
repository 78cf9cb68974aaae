package mutate_test

func outputTests(pattern string) []string { return []string{"internal/app/output " + pattern} }

var _ = plant(
	bug{"a writer takes any exporter's packets", "app/output/udp/writer.go", "keyOf(d.addr) %", "uint64(len(w.shares[0])+len(w.shares[1])) %", outputTests("SeveralWriters")},
	bug{"each writer has a port of its own", "app/output/udp/destination.go", "len(others) == 0 ||", "len(others) >= 0 ||", outputTests("SeveralWriters")},
	bug{"a kept source forbids fragments", "app/output/udp/socket.go", "unix.IP_PMTUDISC_DONT", "unix.IP_PMTUDISC_WANT", outputTests("SmallMTU")},
	bug{"GSO goes through tbf", "app/output/udp/writer.go", " && !w.hop.splitsGSO", "", outputTests("Shaper")},
	bug{"a silent neighbour is sent to", "host/nexthop.go", "return Resolving, nil", "return Resolved, nil", outputTests("SilentGateway")},
	bug{"cached owners outlive a failover", "app/output/udp/choose.go", "clear(c.cache[:])", "", []string{"internal/app/output/udp Cache"}},
	bug{"exporters move without failover", "app/output/udp/pool.go", "!p.config.failover || ", "p.config.probed() && ", outputTests("Failover")},
	bug{"an idle bucket overfills", "app/output/shape/bucket.go", "max(before, earned)", "before", []string{"internal/app/output/shape"}},
)
