// A minimal environment: walk to the right end of a slippery corridor, at a reward of -1 a step.
package main

import "rlwire"

type corridor struct {
	rlwire.Context
	length, position int
	slip             float64
}

func (c *corridor) Task() rlwire.Task {
	observations, actions := rlwire.Discrete(c.length), rlwire.Discrete(2)
	return rlwire.Task{Observations: observations, Actions: actions, StepLimit: 200, Stationary: true}
}

func (c *corridor) Reset() rlwire.Timestep {
	c.position = 0
	return rlwire.Timestep{Observation: rlwire.Index(c.position)}
}

func (c *corridor) Step(action rlwire.Value) rlwire.Timestep {
	hasSlipped := c.Random.Float64() < c.slip
	if movesRight := (action.Index() == 1) != hasSlipped; movesRight {
		c.position++
	} else if c.position > 0 {
		c.position--
	}
	terminated := c.position == c.length-1
	return rlwire.Timestep{Observation: rlwire.Index(c.position), Reward: -1, Terminated: terminated}
}

func main() {
	rlwire.ServeEnvironment(func(c rlwire.Context) *corridor {
		length := c.Options.GetInteger("length", 6, 2, 1000)
		return &corridor{Context: c, length: length, slip: c.Options.GetNumber("slip", 0.1, 0, 1)}
	}, rlwire.Settings{Name: "go-corridor"})
}
