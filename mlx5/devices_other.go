//go:build !linux

package mlx5

import (
	"errors"
	"fmt"
	"runtime"
)

func hostDevices() ([]Device, error) {
	return nil, fmt.Errorf("listing ConnectX cards on %s: %w", runtime.GOOS, errors.ErrUnsupported)
}
