/* Mountain car over the line protocol, on standard input and output. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(void) {
    char line[4096], *field;
    double position = 0;
    double velocity = 0;
    while (fgets(line, sizeof line, stdin)) {
        if ((field = strstr(line, "\"seed\":"))) {
            srand(atoi(field + 7));
            puts("{\"observations\":{\"low\":[-1.2,-0.07],\"high\":[0.6,0.07]},\"actions\":3,"
                 "\"step_limit\":5000,\"repeatable\":true}");
        } else if ((field = strstr(line, "\"action\":"))) {
            velocity = fmax(-0.07, fmin(0.07, velocity + 0.001 * (atoi(field + 9) - 1)
                                        - 0.0025 * cos(3 * position)));
            position = fmax(-1.2, fmin(0.6, position + velocity));
            if (position <= -1.2) velocity = 0;
            printf("{\"observation\":[%.17g,%.17g],\"reward\":-1,\"terminated\":%d}\n",
                   position, velocity, position >= 0.5);
        } else {
            position = -0.6 + 0.2 * rand() / RAND_MAX;
            velocity = 0;
            printf("{\"observation\":[%.17g,0]}\n", position);
        }
        fflush(stdout);
    }
    return 0;
}
