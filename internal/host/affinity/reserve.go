package affinity

import (
	"io/fs"
	"slices"
	"sync"
)

// pinned counts the tiles on each CPU, over all the engines of the process.
var pinned = struct {
	sync.Mutex
	tiles map[int]int
}{tiles: map[int]int{}}

// Reserve picks the best n of the allowed CPUs, and holds them until release.
// It repeats a CPU, or takes another engine's, only when none is free. Shared
// reports that it took another engine's.
func Reserve(n int, allowed, near []int, sysfs fs.FS) (cpus []int, shared bool, release func()) {
	ranked := rank(allowed, near, sysfs)
	pinned.Lock()
	defer pinned.Unlock()
	own := map[int]int{}
	byLoad := func(a, b int) int { return pinned.tiles[a] + own[a] - pinned.tiles[b] - own[b] }
	for range n {
		cpu := slices.MinFunc(ranked, byLoad)
		own[cpu]++
		cpus = append(cpus, cpu)
	}
	shared, release = hold(cpus)
	return cpus, shared, release
}

// Hold keeps Reserve off CPUs that the user chose, until release. Shared
// reports that another engine already has one of them.
func Hold(cpus []int) (shared bool, release func()) {
	pinned.Lock()
	defer pinned.Unlock()
	return hold(cpus)
}

func hold(cpus []int) (shared bool, release func()) {
	cpus = slices.Clone(cpus)
	shared = slices.ContainsFunc(cpus, func(cpu int) bool { return pinned.tiles[cpu] > 0 })
	for _, cpu := range cpus {
		pinned.tiles[cpu]++
	}
	return shared, sync.OnceFunc(func() {
		pinned.Lock()
		defer pinned.Unlock()
		for _, cpu := range cpus {
			pinned.tiles[cpu]--
		}
	})
}
