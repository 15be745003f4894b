% Keep the level of a leaking tank at 0.6. Its inlet valve is closed (0), half open (1) or open (2).
% It uses only functions that both Octave and MATLAB have.
while true
    try
        line = input('', 's');  % Octave's fgetl(stdin) would wait for more than one line.
    catch
        break;  % The input has ended.
    end
    if isempty(line)
        break;
    end
    request = jsondecode(line);
    if isfield(request, 'open')
        rng(request.open.seed);
        leak = 0.1;
        if isfield(request.open.options, 'leak')
            leak = request.open.options.leak;
        end
        response = struct('observations', struct('low', 0, 'high', 1), 'actions', 3, ...
            'options', struct('leak', leak), 'discount', 0.9, 'step_limit', 30, ...
            'stationary', true, 'repeatable', true);
    elseif isfield(request, 'reset')
        level = rand();
        response = struct('observation', level);
    else
        inflow = 0.07 * request.action;
        level = min(max(level + inflow - leak * sqrt(level) + 0.005 * randn(), 0), 1);
        response = struct('observation', level, 'reward', -abs(level - 0.6), ...
            'info', struct('level', level));
    end
    fprintf('%s\n', jsonencode(response));  % The next call of input flushes it.
end
