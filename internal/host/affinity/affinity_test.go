package affinity

import (
	"fmt"
	"slices"
	"testing"
	"testing/fstest"
)

func TestReserveRanksCPUs(t *testing.T) {
	sysfs := fstest.MapFS{} // four cores: CPU n and CPU n+4
	for cpu := range 8 {
		sysfs[fmt.Sprintf("devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu)] = &fstest.MapFile{Data: fmt.Appendf(nil, "%d,%d\n", cpu%4, cpu%4+4)}
	}
	all := []int{0, 1, 2, 3, 4, 5, 6, 7}
	for _, c := range []struct{ allowed, near, want []int }{
		{all, nil, []int{1, 2, 3, 0, 4}},
		{all, []int{2, 3, 6, 7}, []int{2, 3, 6, 7, 1}},
		{[]int{1, 5, 6}, nil, []int{1, 6, 5, 1, 6}},
	} {
		got, shared, release := Reserve(5, c.allowed, c.near, sysfs)
		release()
		if shared || !slices.Equal(got, c.want) {
			t.Errorf("of %v, near %v: %v, want %v", c.allowed, c.near, got, c.want)
		}
	}
}

func TestEnginesGetDifferentCPUsOrAreTold(t *testing.T) {
	reserve := func(want []int, wantShared bool) (release func()) {
		t.Helper()
		got, shared, release := Reserve(len(want), []int{0, 1, 2, 3}, nil, fstest.MapFS{})
		t.Cleanup(release)
		if !slices.Equal(got, want) || shared != wantShared {
			t.Errorf("got %v, shared %v; want %v, %v", got, shared, want, wantShared)
		}
		return release
	}
	for _, wantShared := range []bool{false, true} {
		shared, release := Hold([]int{2})
		t.Cleanup(release)
		if shared != wantShared {
			t.Errorf("Hold reported %v", shared)
		}
	}
	release := reserve([]int{1}, false)
	reserve([]int{3, 0}, false)
	release()
	release() // does nothing
	reserve([]int{1}, false)
	reserve([]int{1, 3}, true)
}

func FuzzParseList(f *testing.F) {
	if got, err := ParseList("2, 4-7\n"); err != nil || !slices.Equal(got, []int{2, 4, 5, 6, 7}) {
		f.Errorf("%v, %v", got, err)
	}
	for _, bad := range []string{"", "1-", "3-1", "1024", "-1", "a"} {
		if _, err := ParseList(bad); err == nil {
			f.Errorf("%q was accepted", bad)
		}
		f.Add(bad)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if cpus, err := ParseList(text); err == nil && (len(cpus) > 2*MaxCPUs || slices.Min(cpus) < 0 || slices.Max(cpus) >= MaxCPUs) {
			t.Fatalf("%q gave %v", text, cpus)
		}
	})
}
