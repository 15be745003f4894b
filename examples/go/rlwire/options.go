package rlwire

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Options holds the options of -A or -E. The constructor must read each one, or it is rejected.
type Options struct {
	requested, effective map[string]string
	names                []string
}

// GetText returns the option name, and records it as effective.
func (o *Options) GetText(name, defaultValue string) string {
	text, isSet := o.requested[name]
	if !isSet {
		text = defaultValue
	}
	if _, isDeclared := o.effective[name]; !isDeclared {
		o.names = append(o.names, name)
	}
	o.effective[name] = text
	return text
}

// GetNumber is like GetText, for a number from min to max.
func (o *Options) GetNumber(name string, defaultValue, min, max float64) float64 {
	text := o.GetText(name, fmt.Sprint(defaultValue))
	value, err := strconv.ParseFloat(text, 64)
	if err != nil || !(value >= min && value <= max) {
		Reject("%s must be from %g to %g, not %s.", name, min, max, text)
	}
	return value
}

// GetInteger is like GetNumber, for an integer.
func (o *Options) GetInteger(name string, defaultValue, min, max int) int {
	value := o.GetNumber(name, float64(defaultValue), float64(min), float64(max))
	if value != math.Floor(value) {
		Reject("%s must be an integer, not %g.", name, value)
	}
	o.effective[name] = strconv.Itoa(int(value))
	return int(value)
}

// GetBoolean is like GetText, for true or false.
func (o *Options) GetBoolean(name string, defaultValue bool) bool {
	text := o.GetText(name, strconv.FormatBool(defaultValue))
	if text != "true" && text != "false" {
		Reject("%s must be true or false, not %s.", name, text)
	}
	return text == "true"
}

func (o *Options) rejectUnread() {
	for name := range o.requested {
		if _, isDeclared := o.effective[name]; !isDeclared && len(o.names) == 0 {
			Reject("it has no option %s. It takes none.", name)
		} else if !isDeclared {
			Reject("it has no option %s. Choose from %s.", name, strings.Join(o.names, ", "))
		}
	}
}
