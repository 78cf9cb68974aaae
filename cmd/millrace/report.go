package main

import (
	"encoding/json"
	"fmt"
)

// A report is what a command that checks something has found.
type report interface {
	fmt.Stringer
	Err() error
}

// writeReport returns the report's own verdict once it is written.
func (a *app) writeReport(asJSON bool, r report) (err error) {
	if asJSON {
		encoder := json.NewEncoder(a.stdout)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(r)
	} else {
		_, err = fmt.Fprint(a.stdout, r)
	}
	if err != nil {
		return err
	}
	return r.Err()
}
