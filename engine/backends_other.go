//go:build !linux

package engine

import (
	"errors"
	"fmt"
	"runtime"
)

// Only Linux has bypass back ends, and so a driver and CPUs to reserve.
var bypassBackends []bypassBackend

type driverKernel = *struct{}

func (*device) reserveCPUs([]int) (cpus []int, shared bool, release func()) {
	return nil, false, func() {}
}

func newPlatform(cfg *Config) (platform, error) {
	if cfg.Backend != Auto && cfg.Backend != Portable || cfg.Promiscuous {
		return nil, fmt.Errorf("%s has only the portable back end, which is never promiscuous: %w; leave both unset", runtime.GOOS, errors.ErrUnsupported)
	}
	return newAnySystem(), nil
}
