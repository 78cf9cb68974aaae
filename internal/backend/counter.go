package backend

import "fmt"

// A CounterAlarm reports once for each run of failures to read a device's drop
// counters, which are read every second.
type CounterAlarm struct{ raised bool }

// Note takes the outcome of a reading.
func (a *CounterAlarm) Note(err error, report func(Event)) {
	if err != nil && !a.raised {
		report(Event{Kind: CounterUnreadable, Tile: -1, Err: fmt.Errorf("the count of dropped packets is out of date: %w", err)})
	}
	a.raised = err != nil
}
