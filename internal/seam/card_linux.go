package seam

import "github.com/millrace-io/millrace/internal/backend/mlx5/sys"

// A Card is a software NIC.
type Card interface {
	Interface() string
	Kernel() sys.Kernel
}
