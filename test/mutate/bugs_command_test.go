package mutate_test

var (
	controlSocket = []string{"internal/app/control"}
	sourceTable   = []string{"internal/app/sources"}
	importer      = []string{"internal/app/samplicator"}
)

var _ = plant(
	bug{"control socket open to all", "app/control/file.go", "0o600", "0o666", controlSocket},
	bug{"another daemon's socket removed at exit", "app/control/file.go", "os.SameFile(info, f.info)", "info != nil", controlSocket},
	bug{"steady sources evicted", "app/sources/table.go", "least == protected", "least == protected-1", sourceTable},
	bug{"evicted counts forgotten", "app/sources/table.go", "t.untracked.add(victim.Counts)", "", sourceTable},
	bug{"a sibling's receivers inherited", "app/samplicator/flows.go", "n.prefix.Contains(p.Addr())", "n.prefix.Bits() < p.Bits()", importer},
)
