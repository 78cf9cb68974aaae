package mutate_test

var (
	ruleText   = []string{"flow"}
	classifier = []string{"internal/classify"}
	parser     = []string{"internal/wire/packet"}
	overlay    = []string{"internal/wire/header Overlay"}
)

var _ = plant(
	bug{"ranges that share one port do not overlap", "../flow/rule.go", "last < otherFirst ||", "last <= otherFirst ||", ruleText},
	bug{"the wider range wins", "classify/group.go", "r.last-r.first, other.last-other.first", "other.last-other.first, r.last-r.first", classifier},
	bug{"a shared page is written in place", "classify/ports.go", "after.version = 0", "_ = after", classifier},
	bug{"a fast path takes a tunnel for plain UDP", "classify/layout.go", "list.class == opensTunnel", "false", classifier},
	bug{"the lookup takes any leaf in its bucket", "classify/resolve_amd64.s", "CMPQ (leaf_key+key_addrs)(AX), ADDRS", "CMPQ ADDRS, ADDRS", classifier},
	bug{"Geneve's control messages are data", "wire/packet/overlay.go", "b[1]&geneveControl == 0", "true", parser},
	bug{"only one MPLS label", "wire/packet/mirror.go", "&bottomOfStack != 0", "|bottomOfStack != 0", parser},
	bug{"no outer checksum on IPv6", "wire/header/layout.go", "t.Checksum || t.Remote.Is6()", "t.Checksum", overlay},
)
