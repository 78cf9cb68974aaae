package output

import (
	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/tile"
)

// count leaves the counting to the engine.
type count struct{}

func newCount(kind.Env) Output { return count{} }

func (count) NewHandler(string, int) tile.Handler { return nil }
func (count) Commit()                             {}
func (count) Stats() Stats                        { return Stats{} }
func (count) Close() error                        { return nil }
