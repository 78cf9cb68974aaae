//go:build !amd64

package header

import "github.com/millrace-io/millrace/internal/hw/sendring"

func (*Template) fillVector(*sendring.Ring, [][]byte, int) int { return 0 }
