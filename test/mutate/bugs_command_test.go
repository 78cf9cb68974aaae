package mutate_test

var (
	sourceTable = []string{"internal/app/sources"}
	importer    = []string{"internal/app/samplicator"}
)

var _ = plant(
	bug{"steady sources evicted", "app/sources/table.go", "least == protected", "least == protected-1", sourceTable},
	bug{"evicted counts forgotten", "app/sources/table.go", "t.untracked.add(victim.Counts)", "", sourceTable},
	bug{"a sibling's receivers inherited", "app/samplicator/flows.go", "n.prefix.Contains(p.Addr())", "n.prefix.Bits() < p.Bits()", importer},
)
