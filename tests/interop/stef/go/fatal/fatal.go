// Package fatal ends a test program at its first error, with the place.
package fatal

import "log"

// Check panics on an error.
func Check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// Must gives a result, or panics on its error.
func Must[T any](result T, err error) T {
	Check(err)
	return result
}
